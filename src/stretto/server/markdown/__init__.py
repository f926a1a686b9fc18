"""A model's Markdown as HTML for the chat page. It is slow to import, so import it on first use."""
