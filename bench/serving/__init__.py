"""Times whole vLLM engines on one GPU, with twinmoe and with vLLM's own MoE back ends.

    python -m bench.serving --models qwen3-int4 --backends twinmoe marlin humming

Each engine has a process of its own, and random weights in a real model's shape. Only the experts
are quantized, attention is Triton's, and nothing goes through Inductor, so compare the figures only
with each other. Decode is one replay of the whole model's CUDA graph, and prefill one eager step.
All back ends first compile their kernels on two layers, so start-up is timed with full caches.
"""
