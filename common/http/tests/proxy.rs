//! Which proxy is chosen. Nothing is sent.

use shippy_http::Connection;

/// The proxy that a connection names, or the error. `variables` is `NAME=value;…`.
fn chosen(url: &str, variables: &str) -> String {
    let variable = |name: &str| {
        variables.split(';').find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
    };
    match Connection::new(url, None, None, false).unwrap().with_proxy(None, variable) {
        Ok(connection) => connection.to_string().split(' ').nth(4).unwrap_or("none").into(),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn the_variables_count_as_they_do_for_curl() {
    for (url, variables, expected) in [
        ("https://box", "HTTPS_PROXY=a:1;https_proxy=b:1;all_proxy=c:1", "http://b:1"),
        ("https://box", "https_proxy=;HTTPS_PROXY=a:1;all_proxy=c:1", "http://a:1"),
        ("https://box", "http_proxy=a:1;ALL_PROXY=socks5h://c", "socks5h://c:1080"),
        ("https://box", "http_proxy=a:1", "none"),
        ("http://box", "http_proxy=a:1;https_proxy=b:1", "http://a:1"),
        ("http://box", "HTTP_PROXY=a:1;HTTPS_PROXY=b:1", "none"),
        ("https://box", "https_proxy=a", "http://a:1080"),
        ("https://box", "https_proxy= HTTP://me:p@ss@a:80/\r", "http://a:80"),
        ("https://box", r"https_proxy=team%5Cme:a%2Fb@[fd00::1]:3128", "http://[fd00::1]:3128"),
        ("https://box", "https_proxy=https://a", "https://a:443"),
    ] {
        assert_eq!(chosen(url, variables), expected, "{variables}");
    }
}

#[test]
fn loopback_and_what_no_proxy_lists_are_reached_directly() {
    let is_direct = |host: &str, list: &str| {
        chosen(&format!("https://{host}"), &format!("ALL_PROXY=a:1;NO_PROXY={list}")) == "none"
    };
    for host in ["LocalHost", "a.localhost.", "127.1.2.3", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"]
    {
        assert!(is_direct(host, ""), "{host}");
    }
    for list in ["*", "a, Team.Test", "a .team.test", "*.team.test", "box.team.test:443"] {
        assert!(is_direct("box.team.test", list), "{list}");
    }
    for list in ["", ",", "eam.test", "box", "box.team.test:8443", "localhost"] {
        assert!(!is_direct("box.team.test", list), "{list}");
    }
    assert!(is_direct("10.1.2.3", "*") && is_direct("10.1.2.3", "10.0.0.0/8"));
    assert!(is_direct("[fd00::1]", "[fd00::1]") && !is_direct("10.1.2.3", "10.1.2.30"));
    assert!(!is_direct("localhost.test", ""));
}

#[test]
fn a_malformed_proxy_is_an_error_that_does_not_quote_it() {
    let token = format!("shippy_{}", "0".repeat(64));
    for proxy in
        ["ftp://hush:1", "hush:port", "http://hush:1#hush@a:1", "http://", "hush a", &token]
    {
        let error = chosen("https://box", &format!("https_proxy={proxy}"));
        assert!(error.contains("in https_proxy is not") && !error.contains("hush"), "{error}");
    }
}
