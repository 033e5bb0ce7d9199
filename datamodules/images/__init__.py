"""Turns image files and arrays, whatever their format, size, channels and depth, into uint8 inputs on one scale."""
