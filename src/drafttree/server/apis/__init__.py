"""The HTTP APIs. Each is a `Body` that parses a request into a `Spec`, and a `Writer` of the service's events."""
