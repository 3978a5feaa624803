unsafe extern "C" {
    safe fn add(a: i32, b: i32) -> i32;
}

fn main() {
    println!("the sum is {}", add(40, 2));
}
