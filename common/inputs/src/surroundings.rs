//! What a test has around it. The process that stands in for a test has the same, and looks it up.

use std::io::{self, IsTerminal};

use shippy_unit::{Digest, Surrounding, Value};

use crate::own_umask;

pub fn value(what: Surrounding) -> io::Result<Value> {
    let answer = |is_so| if is_so { Value::Provided } else { Value::Absent };
    Ok(match what {
        Surrounding::Host => {
            let system = rustix::system::uname();
            Value::Opaque(Digest::of_value(
                "host",
                &[system.nodename(), system.release(), system.version()],
            ))
        }
        Surrounding::Input => {
            answer(std::fs::read_link("/proc/self/fd/0")?.as_os_str() != "/dev/null")
        }
        Surrounding::Superuser => answer(rustix::process::geteuid().is_root()),
        Surrounding::Terminal => answer(
            io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal(),
        ),
        Surrounding::Umask => Value::Opaque(Digest::of_value("umask", &own_umask()?)),
    })
}
