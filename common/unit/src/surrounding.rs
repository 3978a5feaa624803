//! What a test is keyed on where other units get a second run.

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Surrounding {
    /// The host's name and the kernel's release.
    Host,
    /// Whether standard input is anything but `/dev/null`.
    Input,
    /// Whether the user is root.
    Superuser,
    /// Whether one of the standard streams is a terminal.
    Terminal,
    Umask,
}

impl Surrounding {
    pub const ALL: [Self; 5] =
        [Self::Host, Self::Input, Self::Superuser, Self::Terminal, Self::Umask];

    /// As a manifest has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Input => "input",
            Self::Superuser => "superuser",
            Self::Terminal => "terminal",
            Self::Umask => "umask",
        }
    }
}
