"""The ComfyUI backend: image generation by a workflow on a ComfyUI server."""
