"""The Python worker: imports a subject once, forks its ranks, and answers the runner (docs/adapters.md)."""
