"""One module for each wire dialect: a translation onto conversations and updates."""
