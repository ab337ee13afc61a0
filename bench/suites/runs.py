"""The runs behind the manual's figures: a name, and the arguments of `python -m bench`.

Whatever a table compares takes turns within one run.
"""

RUNS = {
    "layer": "--only twinmoe marlin humming humming-grouped --check --host-time --rounds 3",
    "options": "--only twinmoe twinmoe-zipf twinmoe-same twinmoe-invariant twinmoe-float16 "
    "twinmoe-fp8 twinmoe-act-order twinmoe-gate-apart --tokens 1 32 512 8192 --check",
    "kernels": "--kernels",
    "dense": "--dense --check --rounds 3",
    "others": "--only twinmoe --cases others --check --rounds 3",
    "jax": "--only twinmoe-queued twinmoe-jax --cases qwen3-30b-int4 mixtral-awq "
    "--tokens 1 32 512 8192",
    "fp8": "--only twinmoe twinmoe-fp8 twinmoe-fp8-token deepgemm vllm-triton cutlass-w4a8 "
    "humming-a8 humming-a8-grouped matmul-ogs --cases prefill kimi-k2-int4 glm-5-nvfp4 "
    "--tokens 512 2048 8192 --check --rounds 2",
    "sm80": "--only twinmoe marlin --check",
}

# The TWINMOE_ARCHS of the runs in which a Hopper stands in for another chip.
STAND_INS = {"sm80": "80@90"}
