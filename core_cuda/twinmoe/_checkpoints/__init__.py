"""Reads one MoE layer of a checkpoint, on NumPy alone.

`layer.find_layer` is the way in. It checks every name, dtype and shape against the config and
returns where each array comes from, before anything large is read or allocated. A new model is a
row in `families`; a new way of storing weights is a module in `dialects`.
"""
