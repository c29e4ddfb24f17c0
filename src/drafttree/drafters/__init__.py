"""The networks that draft: small language models, and heads trained for one target."""
