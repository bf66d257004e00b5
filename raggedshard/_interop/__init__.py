"""Other libraries' objects. None of those libraries is imported until its objects are met."""
