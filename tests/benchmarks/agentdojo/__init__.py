"""AgentDojo through a real `checkvalve serve`. No model runs. docs/origins.md has the method."""
