//! Outputs are the files that cargo would leave, and each checkout's are its own.
