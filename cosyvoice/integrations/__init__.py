"""Speech for voice-agent frameworks. Each module needs the extra of its name; see docs/agents.md."""
