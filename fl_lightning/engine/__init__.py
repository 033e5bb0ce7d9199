"""The round loop and the interfaces that callbacks, data and reporters implement. It names none of them."""
