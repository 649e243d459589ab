"""What each capability does. `invoke` imports a handler when it is first called."""
