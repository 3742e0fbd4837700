//! Turns a container's changes into an image.
