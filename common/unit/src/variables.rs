//! Classifies environment variables by how they enter a key.

/// Whether cargo sets this for every unit, which puts it in the recipe. `CARGO_PRIMARY_PACKAGE` is keyed only
/// when it is read, so that `-p` does not split the cache.
pub fn is_set_by_cargo(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "CARGO_BIN_NAME",
        "CARGO_CRATE_NAME",
        "CARGO_ENCODED_RUSTFLAGS",
        "CARGO_TRIM_PATHS",
        "OUT_DIR",
    ];
    const PREFIXES: &[&str] = &["CARGO_CFG_", "CARGO_FEATURE_", "CARGO_MANIFEST_", "CARGO_PKG_"];
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether cargo sets this for a build script's run. In a compilation the extra names are the user's.
pub fn is_set_by_cargo_for_scripts(name: &str) -> bool {
    is_set_by_cargo(name)
        || is_metadata(name)
        || matches!(name, "CARGO_TRIM_PATHS_REMAP" | "CARGO_TRIM_PATHS_SCOPE")
        || matches!(name, "DEBUG" | "HOST" | "OPT_LEVEL" | "PROFILE" | "RUSTC_LINKER" | "TARGET")
}

/// Whether this carries metadata from a dependency's build script.
pub fn is_metadata(name: &str) -> bool {
    name.starts_with("DEP_") || name.starts_with("CARGO_DEP_")
}

/// Whether this is keyed by its effect (which program or file was found) instead of its value, provided that
/// a second run with another value gives the same output. In the sandbox only the box sets these.
pub fn is_machine_specific(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "CARGO",
        "CARGO_MAKEFLAGS",
        "HOME",
        "LD_AUDIT",
        "LD_LIBRARY_PATH",
        "LD_PRELOAD",
        "LD_PRELOAD_C_ARGUMENTS",
        "LD_PRELOAD_SETTINGS",
        "LD_PRELOAD_STABLE_NAMES",
        "NUM_JOBS",
        "PATH",
        "RUSTC",
        "RUSTC_WORKSPACE_WRAPPER",
        "RUSTC_WRAPPER",
        "RUSTDOC",
        "TMPDIR",
        "_",
    ];
    NAMES.contains(&name)
}

/// The variables from which libc takes its locale.
pub const LOCALE: &[&str] = &[
    "LANG",
    "LANGUAGE",
    "LC_ADDRESS",
    "LC_ALL",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
    "LOCPATH",
];

/// Whether this affects only the diagnostics, threads or temporary directory of rustc and the C toolchain,
/// and not their output. It is still keyed when any other code reads it.
pub fn is_ignored_for_compilers(name: &str) -> bool {
    const NAMES: &[&str] = &[
        "CI",
        "CLICOLOR",
        "CLICOLOR_FORCE",
        "COLORTERM",
        "COLUMNS",
        "GCC_COLORS",
        "GCC_URLS",
        "LINES",
        "MAKEFLAGS",
        "MALLOC_CONF",
        "MFLAGS",
        "NO_COLOR",
        "OLDPWD",
        "PWD",
        "RUST_BACKTRACE",
        "RUST_LIB_BACKTRACE",
        "RUST_MIN_STACK",
        "RUSTC_ICE",
        "TEMP",
        "TEMPDIR",
        "TERM",
        "TERM_URLS",
        "TERMINFO",
        "TMP",
    ];
    NAMES.contains(&name) || LOCALE.contains(&name)
}

pub fn is_shippy_setting(name: &str) -> bool {
    name.starts_with("SHIPPY_")
}

/// Whether a variable of this name can exist and may be in a manifest.
pub fn can_be_keyed(name: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !is_shippy_setting(name)
}

/// Whether a variable is an address with credentials, as in `https://token@host` or `user:password@proxy`.
/// It errs toward yes, since a password may have any character in it.
pub fn holds_password(name: &str, value: &str) -> bool {
    let has_login = |address: &str| {
        let address = address.strip_prefix("git@").unwrap_or(address);
        let Some((login, _)) = address.rsplit_once('@') else { return false };
        let Some((start, _)) = login.split_once('/') else { return true };
        let start = if start.starts_with('[') {
            start.split_once(']').map_or(start, |it| it.1)
        } else {
            start
        };
        // `host:4873/@scope` is a port and a path.
        let is_port = |it: &str| it.parse::<u16>().is_ok() && login.ends_with('/');
        start.contains('@') || start.split_once(':').is_some_and(|(_, it)| !is_port(it))
    };
    // Without a scheme, it may be a mail address, a list of folders, or `image:tag@sha256:…`.
    let has_bare_login = |text: &str| {
        text.rsplit_once('@').is_some_and(|(login, host)| {
            login.split_once(':').is_some_and(|(user, _)| !user.contains('/'))
                && !login.starts_with(":/")
                && !login.contains(char::is_whitespace)
                && !["sha256:", "sha512:"].iter().any(|it| host.starts_with(it))
        })
    };
    let mut parts = value.split("://");
    name.to_ascii_uppercase().ends_with("_PROXY") && value.contains('@')
        || parts.next().is_some_and(has_bare_login)
        || parts.any(has_login)
}

pub fn is_secret(name: &str, value: &str) -> bool {
    looks_secret(name) || holds_password(name, value)
}

pub fn looks_secret(name: &str) -> bool {
    const SUBSTRINGS: &[&str] =
        &["APIKEY", "AUTHORIZATION", "CREDENTIAL", "PASSPHRASE", "PASSWD", "PASSWORD", "SECRET"];
    const WORDS: &[&str] =
        &["AUTH", "COOKIE", "DSN", "JWT", "KEY", "KEYS", "PASS", "PAT", "PRIVATE", "TOKENS"];
    let name = name.to_ascii_uppercase();
    SUBSTRINGS.iter().any(|part| name.contains(part))
        || name.split(|c: char| !c.is_ascii_alphabetic()).any(|word| WORDS.contains(&word) || word.ends_with("TOKEN"))
        // Such a URL often carries a password.
        || name.ends_with("DATABASE_URL")
}

/// The C toolchain's variables for a target. The `cc` crate builds their names at run time and looks them up
/// in a copy of the environment, which cannot be observed, so every script's manifest has them.
pub fn c_toolchain_names(target: &str) -> Vec<String> {
    const PER_TARGET: &[&str] = &[
        "AR",
        "ARFLAGS",
        "CC",
        "CFLAGS",
        "CPPFLAGS",
        "CXX",
        "CXXFLAGS",
        "CXXSTDLIB",
        "LDFLAGS",
        "NVCC",
        "RANLIB",
        "RANLIBFLAGS",
    ];
    const PLAIN: &[&str] = &[
        "CC_ENABLE_DEBUG_OUTPUT",
        "CC_FORCE_DISABLE",
        "CC_KNOWN_WRAPPER_CUSTOM",
        "CC_SHELL_ESCAPED_FLAGS",
        "CRATE_CC_NO_DEFAULTS",
        "CROSS_COMPILE",
        "SDKROOT",
        "WASI_SDK_PATH",
        "WASI_SYSROOT",
    ];
    let underscored = target.replace(['-', '.'], "_");
    let forms = |name: &&str| {
        [
            name.to_string(),
            format!("HOST_{name}"),
            format!("TARGET_{name}"),
            format!("{name}_{target}"),
            format!("{name}_{underscored}"),
        ]
    };
    PER_TARGET.iter().flat_map(forms).chain(PLAIN.iter().map(|name| name.to_string())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_address_with_credentials_holds_a_password() {
        for value in [
            "http://me:pw@host",
            "http://me@corp:pw@host",
            "https://token@host/a",
            "http://me:a/b@host",
            "http://me:12/b@host",
            "http://me:pw/@host",
            "http://me:a]b/c@host",
            ":pw@host",
            "me:pw@db/app?next=https://host",
            "me:pw@tcp(db:3306)/app",
        ] {
            assert!(holds_password("URL", value), "{value}");
        }
        for value in [
            "rust:1.90@sha256:0",
            "me@corp",
            "ssh://git@host",
            "https://host:4873/@me",
            "ssh://git@host/repo@v1",
            ":/opt/openssl@3/lib",
            "https://[::1]/@me",
        ] {
            assert!(!holds_password("URL", value), "{value}");
        }
        assert!(
            holds_password("https_proxy", "me:pw@proxy")
                && !holds_password("https_proxy", "proxy:80")
        );
    }
}
