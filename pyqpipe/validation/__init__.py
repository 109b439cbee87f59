"""Did the compiler do what the IR says, and what did compression cost?"""
