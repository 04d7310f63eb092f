"""The programs that run the target: ours, vLLM, SGLang, llama.cpp and the user's servers."""
