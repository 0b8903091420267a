"""The open model's text: its encoder, prompts, triggers and traffic."""
