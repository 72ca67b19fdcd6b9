"""The layout-free checkpoint. It knows flat slices of named tensors, and nothing of DeepSpeed."""
