//! Makes an image from another and a change to it.
