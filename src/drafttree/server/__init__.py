"""The OpenAI-compatible server. A front speaks HTTP and keeps the limits; each replica holds one `LLM`."""
