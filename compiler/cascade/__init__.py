"""Plans how chains of layers run stripe by stripe, to fit a memory budget."""
