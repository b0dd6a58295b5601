"""The functions of `import entrenar`, a module for each, which is imported when it is used."""
