// Looks up one name again and again with Go's own resolver, and prints each result: the address or the error.
package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"
)

func main() {
	for name := os.Args[1]; ; time.Sleep(200 * time.Millisecond) {
		start := time.Now()
		limit, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		addresses, err := net.DefaultResolver.LookupHost(limit, name)
		cancel()
		result, when := "other", "soon"
		switch failure, _ := err.(*net.DNSError); {
		case err == nil:
			result = addresses[0]
		case failure != nil && failure.IsNotFound:
			result = "IsNotFound"
		case failure != nil && failure.IsTimeout:
			result = "IsTimeout"
		case failure != nil && failure.IsTemporary:
			result = "IsTemporary"
		}
		if time.Since(start) >= 500*time.Millisecond {
			when = "late"
		}
		fmt.Println(name, result, when)
	}
}
