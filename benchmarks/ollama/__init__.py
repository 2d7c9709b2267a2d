"""The Ollama backend: text generation and loads on an Ollama server that is already running."""
