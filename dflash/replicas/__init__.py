"""The target in vLLM servers that the workflow starts: for text, states and acceptance."""
