"""OpenAI's Responses API: its body, its kinds of tool, its writer, and the store of earlier responses."""
