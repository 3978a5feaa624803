//! Being observed changes nothing for a program.
