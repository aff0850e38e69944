"""The catalogue. Topics stand in order from cause to effect, which findings rely on."""

from importlib import import_module

from verification.harness.claim import Claim

TOPICS = (
    "identity",
    "formula",
    "running",
    "mode",
    "convention",
    "gradients",
    "options",
    "settings",
    "state",
    "layout",
    "size",
    "accuracy",
    "half",
    "bad_input",
    "consequences",
    "history",
    "combinations",
    "transformations",
    "capabilities",
)

CATALOGUE: dict[str, Claim] = {
    claim.name: claim
    for topic in TOPICS
    for claim in import_module(f"{__name__}.{topic}").topic.claims
}
