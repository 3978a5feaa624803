//! What is in the state directory. Every path is relative to it, because a daemon may be unable to
//! reach it from `/`, and because its full path may not fit a socket address.

use crate::Daemon;

/// The broker's alone, mode 0700.
pub const BROKER: &str = "broker";

/// Principals and the hashes of their tokens.
pub const TOKENS: &str = "broker/tokens.json";

/// Blobs and the index. The store's alone, mode 0700.
pub const STORE: &str = "store";

/// A folder of inputs for each run, as hard links into [`STORE`]. The store owns it, and its group
/// is the sandbox helper's, mode 0750.
pub const STAGE: &str = "stage";

/// A folder for each toolchain, named by the BLAKE3 digest of its `bin/rustc`. The store owns it and
/// everyone can read it. A name that begins with a dot is being installed or removed.
pub const TOOLCHAINS: &str = "toolchains";

/// The sandbox helper's alone, mode 0700: for mount points and its self-test.
pub const SANDBOX: &str = "sandbox";

/// A worker's cache of inputs, in place of [`STORE`]. The worker's alone, mode 0700.
pub const WORKER: &str = "worker";

/// Sockets between daemons, and whatever else lasts only until the next start.
pub const RUN: &str = "run";

/// A listening socket. Each one between daemons has one peer, so that it is plain who may ask what
/// even where all daemons share a uid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    /// TCP. Anyone asks the frontend.
    Http,
    /// Local accounts ask the broker.
    Control,
    /// The store asks the broker who a caller is.
    Broker,
    /// The frontend passes requests to the store.
    Store,
    /// The broker passes administrators' requests to the store.
    StoreAdmin,
    /// The store, or a worker in its place, asks the sandbox helper for runs.
    Sandbox,
    /// The store asks the overflow daemon to move blobs to and from object storage.
    Overflow,
    /// The broker has keys, signatures and jobs' tokens checked.
    Signin,
    /// The broker reads and changes people's records in LDAP.
    Directory,
}

impl Socket {
    pub const ALL: [Self; 9] = [
        Self::Http,
        Self::Control,
        Self::Broker,
        Self::Store,
        Self::StoreAdmin,
        Self::Sandbox,
        Self::Overflow,
        Self::Signin,
        Self::Directory,
    ];

    /// Its name in `LISTEN_FDNAMES`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Control => "control",
            Self::Broker => "broker",
            Self::Store => "store",
            Self::StoreAdmin => "store-admin",
            Self::Sandbox => "sandbox",
            Self::Overflow => "overflow",
            Self::Signin => "signin",
            Self::Directory => "directory",
        }
    }

    /// Where to connect. [`Socket::Http`] is not a file, and nothing is at its path.
    pub fn path(self) -> String {
        match self {
            Self::Control => "control.sock".to_owned(),
            // Short, because the frontend may connect only to an address of under 16 bytes.
            _ => format!("{RUN}/{}", self.name()),
        }
    }

    /// The daemon that accepts on it.
    pub const fn server(self) -> Daemon {
        match self {
            Self::Http => Daemon::Frontend,
            Self::Control | Self::Broker => Daemon::Broker,
            Self::Store | Self::StoreAdmin => Daemon::Store,
            Self::Sandbox => Daemon::Sandbox,
            Self::Overflow => Daemon::Overflow,
            Self::Signin => Daemon::Signin,
            Self::Directory => Daemon::Directory,
        }
    }

    /// The only daemon that may connect, or `None` if anyone may.
    pub const fn client(self) -> Option<Daemon> {
        match self {
            Self::Http | Self::Control => None,
            Self::Broker | Self::Sandbox | Self::Overflow => Some(Daemon::Store),
            Self::Store => Some(Daemon::Frontend),
            Self::StoreAdmin | Self::Signin | Self::Directory => Some(Daemon::Broker),
        }
    }
}
