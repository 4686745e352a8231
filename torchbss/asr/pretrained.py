"""Models from the Hugging Face hub or from a folder."""

from typing import Any


def pretrained(kind: str, name: str, extra: str, **options: Any) -> tuple[Any, Any]:
    """A model by the class `kind` of transformers, and its processor. Neither may bring code."""
    try:
        import transformers
    except ImportError as error:
        raise ValueError(f"{extra} needs the extra torchbss[{extra}]: {error}") from error
    try:
        model = getattr(transformers, kind).from_pretrained(
            name, trust_remote_code=False, **options
        )
        return model, transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        raise ValueError(f"cannot load the model {name}: {error}") from error
