"""The backend for any running server that speaks OpenAI's protocol."""
