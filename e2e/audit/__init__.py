"""Every OpInfo operator, exported with and without the fixes and compared with eager."""
