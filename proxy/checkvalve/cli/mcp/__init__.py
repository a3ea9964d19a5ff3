"""`checkvalve mcp`: stdio servers, the clients that start them, and pinned tools."""
