"""The list of models, which OpenAI's and Anthropic's clients ask for at the same path."""

from datetime import datetime, timezone

from drafttree.server.writer import Json


def describe_model(name: str, created: int, max_context: int, for_anthropic: bool) -> Json:
    if for_anthropic:
        return {
            "id": name,
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(created, timezone.utc).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": max_context,
        }
    # OpenAI gives no context size. Clients look for it under the names of vLLM, OpenRouter and llama.cpp.
    sizes = {"max_model_len": max_context, "context_length": max_context, "meta": {"n_ctx": max_context}}
    return {"id": name, "object": "model", "created": created, "owned_by": "drafttree", **sizes}


def list_models(model: Json, for_anthropic: bool) -> Json:
    if for_anthropic:
        return {"data": [model], "has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return {"object": "list", "data": [model]}
