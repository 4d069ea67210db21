"""From what a caller gives to a checked request: prompts, chats and admission."""
