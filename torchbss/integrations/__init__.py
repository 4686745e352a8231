"""Front ends inside other toolkits. Each module is named for its toolkit."""
