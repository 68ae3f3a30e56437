"""The passes of the simplify phase that serve language models."""
