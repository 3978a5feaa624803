//! OpenSSH public keys, as people paste them.
//!
//! No error quotes more of its input than an option's name, since it may be a private key.

use shippy_ipc::signin::SshKey;
use shippy_wire::text::checked;
use ssh_key::public::KeyData;
use ssh_key::{HashAlg, PublicKey};

const MAX_KEYS: usize = SshKey::MAX_FOR_A_PRINCIPAL;
/// With these limits the largest record fits a datagram.
const MAX_COMMENT_BYTES: usize = 256;
const MAX_KEY_BYTES: usize = 1024;
/// Longer than the name of any of sshd's options.
const MAX_OPTION_BYTES: usize = 20;

/// Weaker keys can be broken, and the RSA library verifies no larger ones.
const RSA_BITS: std::ops::RangeInclusive<usize> = 2048..=4096;

/// Each distinct key in `pasted`, each item of which is a key or a
/// whole `authorized_keys` file.
pub fn parse(pasted: &[String]) -> Result<Vec<SshKey>, String> {
    let is_private = |text: &String| {
        text.contains("PRIVATE KEY-----")
            || text.contains("PRIVATE KEY ----")
            || text.contains("PuTTY-User-Key-File")
    };
    if pasted.iter().any(is_private) {
        return Err(
            "that is a private key: keep it to yourself, and give its public key, the .pub file"
                .into(),
        );
    }
    let mut keys: Vec<PublicKey> = Vec::new();
    for (item, text) in (1..).zip(pasted) {
        let lines = text.lines().flat_map(|line| line.split('\r'));
        for (number, line) in (1..).zip(lines) {
            let line = line.trim_start_matches('\u{FEFF}').trim();
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let key = parse_line(line)
                .map_err(|why| format!("pubkeys item {item}, line {number}: {why}"))?;
            if !keys.iter().any(|known| known.key_data() == key.key_data()) {
                keys.push(key);
            }
            if keys.len() > MAX_KEYS {
                return Err(format!("a principal may have {MAX_KEYS} keys"));
            }
        }
    }
    keys.iter().map(describe).collect()
}

/// The first keys among `lines` that [`parse`] would take. A directory may hold others too, for sshd.
pub fn usable(lines: &[String]) -> Vec<SshKey> {
    lines.iter().filter_map(|line| describe(&parse_line(line).ok()?).ok()).take(MAX_KEYS).collect()
}

pub fn describe(key: &PublicKey) -> Result<SshKey, String> {
    let line = key.to_openssh().map_err(|error| error.to_string())?;
    Ok(SshKey { line, fingerprint: key.fingerprint(HashAlg::Sha256).to_string() })
}

fn parse_line(line: &str) -> Result<PublicKey, String> {
    if line.starts_with("---- BEGIN SSH2") || line.starts_with("-----BEGIN") {
        return Err("this is not OpenSSH's format: convert it with `ssh-keygen -i`".into());
    }
    let (options, rest) = split_options(line);
    if options.split(',').any(|option| option.eq_ignore_ascii_case("cert-authority")) {
        return Err("a certificate authority cannot sign in: list the key itself".into());
    }
    if split_key(line).is_none() && split_key(rest).is_some() {
        return Err(refusal_of(options));
    }
    let (mut key, encoded_bytes, comment) = split_key(line)
        .ok_or("expected an OpenSSH public key on one line, such as `ssh-ed25519 AAAA… comment`")?;
    match key.key_data() {
        KeyData::Rsa(rsa) if !RSA_BITS.contains(&bits(rsa.n.as_positive_bytes())) => {
            return Err(format!(
                "an RSA key must have {} to {} bits",
                RSA_BITS.start(),
                RSA_BITS.end()
            ));
        }
        KeyData::Dsa(_) | KeyData::Other(_) => {
            return Err("only Ed25519, ECDSA and RSA keys can sign in, and no certificates".into());
        }
        _ if encoded_bytes > MAX_KEY_BYTES => {
            return Err(format!("the key is longer than {MAX_KEY_BYTES} characters"));
        }
        _ => {}
    }
    if comment.iter().any(|word| word.starts_with("AAAA") && word.len() > 60) {
        return Err("there are two keys here: put each on a line of its own".into());
    }
    key.set_comment(checked("comment", comment.join(" "), MAX_COMMENT_BYTES)?);
    Ok(key)
}

/// The box enforces no option, and a key that lost its options would be allowed more than its owner
/// meant. This names the first option and not its value, which may hold a password.
fn refusal_of(options: &str) -> String {
    let name = options.split(['=', ',']).next().unwrap_or_default();
    let is_a_name = |name: &&str| {
        name.len() <= MAX_OPTION_BYTES
            && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '-')
    };
    let first = Some(name).filter(is_a_name).map(|name| format!(", beginning with `{name}`"));
    format!(
        "the key has options{}. The box cannot enforce options such as from= and command=: remove \
         them only if the key may sign in from anywhere, at any time",
        first.unwrap_or_default()
    )
}

/// The key that `text` begins with, the length of its base64, and the words after it.
fn split_key(text: &str) -> Option<(PublicKey, usize, Vec<&str>)> {
    let mut words = text.split_whitespace();
    let (kind, encoded) = (words.next()?, words.next()?);
    let key = PublicKey::from_openssh(&format!("{kind} {encoded}")).ok()?;
    Some((key, encoded.len(), words.collect()))
}

/// Splits at the first space outside quotes, where the options of an `authorized_keys` line end.
fn split_options(line: &str) -> (&str, &str) {
    let (mut quoted, mut previous) = (false, ' ');
    let end = line.find(|character: char| {
        quoted ^= character == '"' && previous != '\\';
        previous = character;
        character.is_whitespace() && !quoted
    });
    line.split_at(end.unwrap_or(line.len()))
}

fn bits(number: Option<&[u8]>) -> usize {
    let Some(bytes @ [first, ..]) = number else { return 0 };
    bytes.len() * 8 - first.leading_zeros() as usize
}
