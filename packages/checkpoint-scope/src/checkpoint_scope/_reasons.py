"""The texts with which `report()` explains why a tensor was stored, or why a scope did nothing."""

# Reasons for storing a tensor that depend on the op that made it.
KEPT = "kept by keep="
WOULD_PIN = "recomputing it would hold a kept result that is at least as large"
NOT_ATEN = "made by a custom op or a collective"
NOT_REPEATABLE = "made by an op that may not repeat bit for bit"
WOULD_SYNCHRONISE = "recomputing it would wait for the device"
TUNED = "made by a convolution under cudnn.benchmark, which may choose another algorithm in backward"
AUTOCAST_INSIDE = "made by an op whose kernel obeys autocast"
SIDE_EFFECTS = "made by an op with side effects"
UNKNOWN_DRAW = "random numbers whose generator state could not be captured"

# Reasons for storing a tensor that depend on where it was made, or on what it was made from.
IN_FUNCTION = "made in a custom Function, compiled code or inference_mode"
IN_BACKWARD = "made during backward"
NOT_PLAIN = "made from or as a subclass, sparse, nested, quantized or inference tensor"
GATHERED = "made from a weight that FSDP gathered within the scope"
UNINITIALISED = "uninitialised memory that recorded ops did not fill"

# Reasons for storing a tensor that arise after it was made.
CHANGED = "changed by something that the scope did not record"
CHANGED_BEFORE = "in an earlier run, changed by something that the scope did not record"
UNWATCHED = "outlives its scope as a detached alias, through which it could be changed unseen"
THROUGH_FUNCTION = "passed through a custom Function, which may have changed it"
LATER_SCOPE = "input of a later scope"
INPUT_GONE = "an input was changed or freed before it was saved"
OTHER_STREAM = "saved on a second CUDA stream"

# Reasons why a scope did nothing.
NO_GRADIENTS = "gradients are off"
IN_TRANSFORM = "inside torch.func or a tracer"
IN_CHECKPOINT = "inside torch.utils.checkpoint"
OPENED_IN_BACKWARD = "opened during backward"
UNDER_UNKNOWN_HOOKS = "inside saved-tensor hooks that were entered before checkpoint_scope was imported"
