"""The stages of a layer that a failure can lie in. Findings use them to tell cause from effect."""

TRAINING_OUTPUT = "training output"
EVAL_OUTPUT = "eval output"
RUNNING_STATISTICS = "running statistics"
TRAINING_GRADIENTS = "training gradients"
EVAL_GRADIENTS = "eval gradients"

ALL_GRADIENTS = (TRAINING_GRADIENTS, EVAL_GRADIENTS)
ALL_EVAL = (EVAL_OUTPUT, EVAL_GRADIENTS)
ALL_NUMBERS = (TRAINING_OUTPUT, EVAL_OUTPUT, RUNNING_STATISTICS, *ALL_GRADIENTS)

# Where a fault in one stage shows as well.
DOWNSTREAM = {
    TRAINING_OUTPUT: ALL_NUMBERS,
    RUNNING_STATISTICS: (RUNNING_STATISTICS, *ALL_EVAL),
    EVAL_OUTPUT: ALL_EVAL,
    TRAINING_GRADIENTS: ALL_GRADIENTS,
    EVAL_GRADIENTS: (EVAL_GRADIENTS,),
}


def output_stage(training: bool) -> str:
    return TRAINING_OUTPUT if training else EVAL_OUTPUT


def gradient_stage(training: bool) -> str:
    return TRAINING_GRADIENTS if training else EVAL_GRADIENTS
