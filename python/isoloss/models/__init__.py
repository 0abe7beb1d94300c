"""The user's own model, under --model: how it is built, fed and made its own reference (docs/subjects.md)."""
