//! The control socket, `shippyctl`, and the ways to obtain a token.

mod accounts;
mod action;
mod caller;
mod crowding;
mod ctl;
mod guests;
mod identity;
mod issuer;
mod ldap;
mod oidc;
mod protocol;
mod pubkeys;
mod sign_in;
mod ssh;
mod tokens;
mod tokens_file;
mod toolchains;
mod web;
