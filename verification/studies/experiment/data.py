"""Fashion-MNIST (Zalando SE, MIT licence): from a folder, Debian's package or a download."""

import gzip
import hashlib
import zlib
from pathlib import Path

import numpy as np
import pooch

from verification.common.errors import UsageError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
HOW_TO_GET = (
    "Get Fashion-MNIST with `apt-get install dataset-fashion-mnist`, "
    f"or put its four files from {URL} in a folder and pass --data DIR."
)
# The publisher's MD5 of each archive, and the SHA-256 of its content: Debian recompresses them.
FILES = {
    "train-images-idx3-ubyte": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    "train-labels-idx1-ubyte": (
        "25c81989df183df01b3e8a0aad5dffbe",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    "t10k-images-idx3-ubyte": (
        "bef4ecab320f06d8554ea6380940ec79",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    "t10k-labels-idx1-ubyte": (
        "bb300cfdad3c16e7a12a480ee83cd310",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}


def load(folder: Path | None) -> list[np.ndarray]:
    """Training images and labels, then test images and labels."""
    if folder is None and DEBIAN.is_dir():
        folder = DEBIAN
    return [_read(_find(folder, name) if folder else _download(name), name) for name in FILES]


def _find(folder: Path, name: str) -> Path:
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    raise UsageError(f"there is no {name}.gz, or {name}, in {folder}. {HOW_TO_GET}")


def _download(name: str) -> Path:
    pooch.get_logger().setLevel("WARNING")
    try:
        cache, checksum = pooch.os_cache("bnverify"), f"md5:{FILES[name][0]}"
        return Path(pooch.retrieve(f"{URL}{name}.gz", checksum, f"{name}.gz", cache))
    except (OSError, ValueError) as error:
        cause = "has a wrong checksum" if type(error) is ValueError else "could not be downloaded"
        raise UsageError(f"{name}.gz {cause}. {HOW_TO_GET}") from error


def _read(path: Path, name: str) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is cut off or damaged: {error}") from error
    if hashlib.sha256(content).hexdigest() != FILES[name][1]:
        raise UsageError(f"{path} is not Fashion-MNIST's {name}: it is cut off, or another file")
    if "labels" in name:
        return np.frombuffer(content, np.uint8, offset=8).astype(np.int64)
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 1, 28, 28) / np.float32(255)
