use proc_macro::{Literal, TokenStream, TokenTree};

/// Reads a file and a variable, and tells the compiler of neither.
#[proc_macro]
pub fn stamp(_: TokenStream) -> TokenStream {
    let file = std::fs::read_to_string("app/for-macro").unwrap();
    let variable = std::env::var("FOR_MACRO").unwrap_or("unset".into());
    TokenTree::from(Literal::string(&format!("{} {variable}", file.trim()))).into()
}
