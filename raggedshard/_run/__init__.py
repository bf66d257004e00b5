"""The engine: it traces a task, chooses a layout, launches programs and collects their results."""
