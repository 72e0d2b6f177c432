"""All that one job needs. Nothing here knows of Ray or of scheduling, and none of it is public API."""

__all__: list[str] = []
