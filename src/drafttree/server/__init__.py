"""The HTTP server. A front speaks the clients' APIs and keeps the limits; each replica holds one `LLM`."""
