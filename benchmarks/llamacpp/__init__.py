"""The llama.cpp backend: text generation, perplexity and loads on a llama-server that Veribench starts."""
