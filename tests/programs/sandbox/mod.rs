//! `shippy-sandbox` alone, with the tests in the store's place.

mod confinement;
mod ending;
mod limits;
mod start_up;
mod work;
